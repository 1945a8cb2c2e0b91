"""Looking at a job before it runs: inside one layout, and across all of them."""
