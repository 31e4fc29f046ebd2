"""The paper's SiamFAST: one feature pyramid per frame, and a PD-RPN per target."""
