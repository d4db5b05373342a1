"""What several kinds of operation share: optional operands, blocks and their scales, and copies."""
