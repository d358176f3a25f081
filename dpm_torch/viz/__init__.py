"""Pictures and tables, for people. A picture is a uint8 (3, H, W) tensor."""
