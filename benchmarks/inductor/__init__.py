"""The kernels that stock Inductor generates for a few models, launched again by Triton and by Tegula."""
