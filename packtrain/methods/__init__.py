"""What only some scripts need: preferences, rollouts and diffusion."""
