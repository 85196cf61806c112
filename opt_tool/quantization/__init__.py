"""`--quantize`: calibration, the search for each layer's precision, and accuracy measurement."""
