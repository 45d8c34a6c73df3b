"""HTML pages, plots and path diagrams."""
