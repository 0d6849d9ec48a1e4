from delphi_agent.cli import main

main()
