"""Results as HTML. Charts are plain HTML and SVG in percent, so they fit any width and need no script."""
