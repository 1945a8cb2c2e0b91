"""What an exact run needs of the devices: replicas that compute alone, and sums in one order."""
