"""What a fit stores, and the quantities, checks and exports made from that alone."""
