"""Commands that use cards but do not serve. Nothing on the serving path imports them."""
