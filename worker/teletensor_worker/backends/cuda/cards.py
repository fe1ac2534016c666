"""Which cards the kernels run on."""

from teletensor_worker.errors import StartupError

OLDEST = 7, 5  # Compute capability. That is Turing: a T4, or an RTX 20.


def check(index: int, name: str, capability: tuple[int, int]) -> None:
    if capability < OLDEST:
        has, needs = ("{}.{}".format(*each) for each in (capability, OLDEST))
        raise StartupError(
            f"GPU {index}, {name}, is too old: it has compute capability {has}, and the kernels "
            f'need {needs}. Use another card, or the backend "numpy".'
        )
