"""Jobs that run on ranks: fine-tuning (`job`), the checks of a layout (`verify`) and of the machine
(`health`), and starting and stopping their ranks (`ranks`).

What the command line imports before it starts ranks imports no torch.
"""
