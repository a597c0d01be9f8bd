"""What push, promote, rollback and versions must do on every platform."""

import json

import pytest

from tests.support.runs import cli
from tests.support.serving import push, save_model
from tfx_convoy.errors import ConvoyError
from tfx_convoy.serving.registry import Registry


class PlatformContract:
    """`platform` has the options of a push, and `labels()` as the service itself has them."""

    def test_the_labels_mean_the_same(self, platform, tmp_path):
        base = tmp_path / "base"
        one, two, three, four = (
            save_model(tmp_path / str(n), scale=float(n)) for n in (1, 2, 3, 4)
        )

        def expect(stable, canary):
            assert platform.labels() == Registry(str(base)).labels()
            assert platform.labels() == {"stable": stable, "canary": canary}

        first = push(one, base, **platform.options)
        expect(first, first)
        second = push(two, base, label="canary")
        expect(first, second)
        cli("promote", base)
        expect(second, second)
        push(three, base, label="canary")
        cli("rollback", base, "--label", "canary")
        expect(second, second)
        cli("rollback", base)
        expect(first, first)
        listed = json.loads(cli("versions", base, "--json"))
        assert [each["rolled_back"] for each in listed] == [False, True, True]
        assert all(move.is_confirmed for move in Registry(str(base)).history.moves)

        with platform.failing(), pytest.raises(ConvoyError, match="was withdrawn"):
            push(four, base)
        expect(first, first)
        fourth = push(four, base, keep=1)
        expect(fourth, fourth)
        assert Registry(str(base)).versions() == [first, fourth]
        self.check_further(platform, base, first, fourth)
