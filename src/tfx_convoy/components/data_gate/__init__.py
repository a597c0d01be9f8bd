"""DataGate holds a run whose new labels are not what the served model expects."""
