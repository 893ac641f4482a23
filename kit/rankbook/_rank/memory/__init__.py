"""Measures a rank's memory, in a lab, a recorded job or a plan."""
