from jaxinfer_serving.cli import main

main()
