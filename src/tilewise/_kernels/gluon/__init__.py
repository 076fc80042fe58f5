"""What any Gluon attention kernel could use: rings, TMA, handing out tiles, scoring and softmax. No wgmma."""
