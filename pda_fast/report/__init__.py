"""Scores, figures and the HTML report. Depends on predictions only, not on methods."""
