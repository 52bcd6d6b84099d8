"""The page's pictures, as inline SVG."""
