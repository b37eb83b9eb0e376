from tests.contract.cases import Case

CASES = {
    "ERM": Case(),
    "SAM": Case(zero_strength=lambda: {"rho": 0.0}),
}
