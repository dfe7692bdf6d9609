"""These passes steer the layouts and kernels that Inductor generates around ours."""
