"""Architectures and their networks. Networks hold weights and no tracking state.

`registry`, `config`, `dimensions`, `queries` and each architecture's `config` import no torch.

Shape symbols: N regions, S tile side, C channels, H rows, W columns, P proposals, A anchors,
K neighbors, D template length, E embedding length.
Boxes are `cx, cy, w, h` in tile pixels unless stated otherwise.
"""
