"""The numerical check (gradcheck): analytic gradients against finite differences."""
