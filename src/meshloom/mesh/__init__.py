"""Named dimensions, and where they lie on devices. No other package knows a mesh axis."""
