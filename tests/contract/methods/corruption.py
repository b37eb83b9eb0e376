from tests.contract.cases import Case

CASES = {
    "FairSAM": Case(),
}
