"""Names models as `user/model:QUANT`. Names come from paths alone, so finding one model opens no other."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from longdraft.gguf_loader.hub.hub_names import main_models, tag_of
from longdraft.gguf_loader.hub.scan import FileSet

_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")


def names_of(sets: Sequence[FileSet], taken: Collection[str] = ()) -> list[list[str]]:
    """All the names of each set. The first is the one to show, and no other set shows it, in any case of letters.

    A name that is `taken` is never shown.
    """
    file_names = defaultdict(list)
    for files in sets:
        file_names[files.repo].append(files.file_name)
    models = {repo: main_models(names) for repo, names in file_names.items()}
    choices = [_choices(files, files.file_name in models[files.repo]) for files in sets]
    users = Counter(name for names in choices for name in {each.casefold() for each in names})
    users.update(taken)
    numbered: Counter[str] = Counter()
    named = []
    for names in choices:
        shown = next((name for name in names if users[name.casefold()] == 1), None)
        if not shown:  # Two folders of one kind hold the same file.
            numbered[names[-1].casefold()] += 1
            shown = f"{names[-1]}.{numbered[names[-1].casefold()]}"
        named.append([shown, *names])
    return named


def short_forms(name: str) -> set[str]:
    """The name with and without its user, and with and without what follows the colon."""
    repo, colon, tag = name.partition(":")
    model = repo.rpartition("/")[2]
    return {name, repo, model, model + colon + tag}


def typable(name: str) -> str:
    return "".join(character if character.isprintable() else "_" for character in name)


def _choices(files: FileSet, is_main_model: bool) -> list[str]:
    """From the most wanted name to the most exact one."""
    stem = _ENDING.sub("", files.file_name)
    if not files.repo:
        plain = [stem]
    elif is_main_model:
        plain = [f"{files.repo}:{tag_of(files.file_name)}", f"{files.repo}:{stem}"]
    else:
        plain = [f"{files.repo}:{stem}"]
    return [typable(name + suffix) for name in plain for suffix in ("", f"@{files.location}")]
