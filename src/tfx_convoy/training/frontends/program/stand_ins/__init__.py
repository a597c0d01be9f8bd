"""What a program gets in place of its own set-up of strategies and devices."""
