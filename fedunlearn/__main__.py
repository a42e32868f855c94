from fedunlearn.commands.cli.main import run_program

run_program()
