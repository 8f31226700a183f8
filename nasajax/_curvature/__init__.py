"""The curvature of F on a run's own samples, and the Newton steps that it allows."""
