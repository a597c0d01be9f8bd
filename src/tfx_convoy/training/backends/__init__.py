"""What runs the step. Each back end joins the workers and starts the controller."""
