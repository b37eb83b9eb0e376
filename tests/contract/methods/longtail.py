from tests.contract.cases import Case

CASES = {
    "CAR": Case(zero_strength=lambda: {"weight": 0.0}),
}
