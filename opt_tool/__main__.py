from opt_tool.cli import main

main()
