"""Pure values: types, formulas, polynomials, epilogues and problems. Nothing here knows a graph."""
