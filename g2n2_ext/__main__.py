from g2n2_ext.cli import main

main()
