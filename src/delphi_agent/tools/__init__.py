"""What the model can call, and the policy that decides whether it may."""
