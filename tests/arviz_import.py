import warnings

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)
    import arviz as az

__all__ = ["az", "elpd"]


def elpd(loo):
    return float(loo.elpd_loo if hasattr(loo, "elpd_loo") else loo.elpd)
