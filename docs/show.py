"""Puts a tutorial's latest plot into its page, while the manual is built."""

import base64
import html
import io

from matplotlib import pyplot


def figure(description):
    picture = io.BytesIO()
    pyplot.savefig(picture, format="png", dpi=110, bbox_inches="tight")
    pyplot.close("all")
    data = base64.b64encode(picture.getvalue()).decode()
    return f'<p><img alt="{html.escape(description)}" src="data:image/png;base64,{data}"></p>'
