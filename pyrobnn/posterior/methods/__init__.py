"""The sources of draws that belong to one method. `load` finds them by name."""
