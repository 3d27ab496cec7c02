from okazu.cli import main

main(prog_name="okazu")
