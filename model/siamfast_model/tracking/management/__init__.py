"""Track management: the rules by which tracks are confirmed, lost, departed and retired."""
