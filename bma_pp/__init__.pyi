from .errors import BmaError as BmaError
