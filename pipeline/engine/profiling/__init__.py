"""One more launch, under a profiler or a sanitizer."""
