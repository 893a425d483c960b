"""Reports of sweeps and Pareto fronts: a CSV table, plots and an HTML page."""
