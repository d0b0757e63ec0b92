"""`pannier completion`."""

import click
from click.shell_completion import shell_complete

# Bash splits words at the colon in a model's name. This joins them again for click, and takes what bash
# regards as earlier words off each answer.
_BASH_COLONS = """\
_pannier_whole_words() {
    local line=${COMP_LINE:0:COMP_POINT}
    local word=${line##* }
    read -ra COMP_WORDS <<< "${line% *}"
    COMP_CWORD=${#COMP_WORDS[@]}
    COMP_WORDS+=("$word")
    _pannier_completion "$1"
    COMPREPLY=("${COMPREPLY[@]#"${word%"${word##*:}"}"}")
}
complete -o nosort -F _pannier_whole_words pannier"""


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a script that makes a shell complete commands and models."""
    shell_complete(context.find_root().command, {}, "pannier", "_PANNIER_COMPLETE", f"{shell}_source")
    if shell == "bash":
        print(_BASH_COLONS)
