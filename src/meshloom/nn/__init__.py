"""The layers that every model family shares. They name dimensions, and never a mesh axis."""
