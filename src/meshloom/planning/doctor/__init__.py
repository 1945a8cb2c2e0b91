"""`meshloom doctor`: whether training works on this machine or cluster. `report.py` lists the checks."""
