"""What plots, reports and saved files read from results, as plain tables.

A view that needs the models is kept on its comparison, so it is still there after a load.
"""
