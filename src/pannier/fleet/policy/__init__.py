"""All that the fleet decides, as `decide(state, event, now) -> effects`. Pure: no clock, no I/O and no task."""
