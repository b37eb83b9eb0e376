from tests.contract.cases import Case

CASES = {
    "ERM": Case(exempt={"test_differs_from_erm_and_its_baseline_at_full_strength": "is the baseline"}),
    "SAM": Case(zero_strength=lambda: {"rho": 0.0}),
}
