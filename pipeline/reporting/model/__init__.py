"""What there is to say about results, in no particular format."""
