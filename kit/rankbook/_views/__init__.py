"""Figures of a cell's records, whether those come from a lab, a recording or a plan."""
