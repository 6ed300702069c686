"""What every part needs: errors, limits, notes, signals and the spelling of numbers."""
