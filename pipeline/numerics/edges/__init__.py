"""Input sets from the ends of each format's range, and what their failures point to."""
