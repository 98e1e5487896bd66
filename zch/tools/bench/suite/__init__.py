"""What `catalog` lists. Each case checks that its sides agree before it times them."""
